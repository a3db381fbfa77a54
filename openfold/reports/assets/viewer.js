// Draws the models of #view-data with 3Dmol.js and wires up the page's controls.
(() => {
  "use strict";
  const view = JSON.parse(document.getElementById("view-data").textContent);
  const stage = document.getElementById("viewer");
  const pointed = document.getElementById("pointed");
  const colouring = document.getElementById("colouring");
  const sideChains = document.getElementById("side-chains");

  if (!document.createElement("canvas").getContext("webgl2")) {
    stage.hidden = true;
    pointed.textContent = "The 3D view needs WebGL, which this browser does not offer.";
    return;
  }

  const viewer = $3Dmol.createViewer(stage, { backgroundColor: "white", antialias: true });
  const hint = pointed.textContent;
  const unmeasured = "#52606d";
  let scene, models, firstView;

  const band = (score) =>
    score === null ? unmeasured : (view.bands.find((b) => score >= b.low) ?? view.bands.at(-1)).colour;
  const colourings = {
    confidence: ({ plddt }) => band(plddt),
    lddt: ({ lddt }) => band(lddt),
    error: ({ error }) => (error === null ? unmeasured : view.errorBands.findLast((b) => error >= b.low).colour),
    chain: ({ chain }) => view.chainColours[chain % view.chainColours.length],
    position: ({ place }) => new $3Dmol.Gradient.ROYGB(0, 1).valueToHex(1 - place),
  };

  function describe({ resn, properties: { chain, number, plddt, error, lddt } }) {
    const facts = [`Chain ${view.chainIds[chain]}`, `${resn} ${number}`];
    if (error !== null) facts.push(`${error} Å off`);
    if (lddt !== null) facts.push(`lDDT ${lddt}`);
    if (plddt !== null) facts.push(`pLDDT ${plddt}`);
    return facts.join(", ");
  }

  function load(chosen) {
    scene = chosen;
    viewer.removeAllModels();
    models = scene.models.map(({ pdb, residues }) => {
      const model = viewer.addModel(pdb, "pdb");
      for (const atom of model.selectedAtoms({})) {
        const [chain, number, plddt, segment, error, lddt] = residues[atom.resi];
        const place = atom.resi / residues.length;
        Object.assign(atom.properties, { chain, number, plddt, error, lddt, place });
        // 3Dmol cuts the ribbon at every poor peptide bond, which would hide an untrained model.
        atom.reschain = 2 * segment;
      }
      return model;
    });
    viewer.setHoverable(
      {},
      true,
      (atom) => (pointed.textContent = describe(atom)),
      () => (pointed.textContent = hint),
    );
    if (firstView) viewer.setView(firstView);
    viewer.zoomTo().zoom(Math.min(1.2, (0.9 * stage.clientWidth) / stage.clientHeight));
    firstView = viewer.getView();
    if (view.scenes) {
      document.getElementById("scene-name").textContent = scene.name;
      document.getElementById("rmsd").textContent =
        scene.rmsd === null ? "" : `Cα RMSD after superposition: ${scene.rmsd.toFixed(2)} Å`;
    }
  }

  function draw() {
    const chosen = view.scenes?.[document.querySelector("[name=scene]:checked")?.value ?? 0] ?? view;
    if (chosen !== scene) load(chosen);
    models.forEach((model, index) => {
      const { label, colour } = scene.models[index];
      const isTrue = label === "True";
      const colorfunc = (atom) => (isTrue ? colour : colourings[colouring.value](atom.properties));
      const shown = document.querySelector(`[data-model="${isTrue ? 0 : 1}"]`)?.checked ?? true;
      // The truth is a thin line: as a ribbon it would hide a good prediction's colours.
      const shape = isTrue ? { style: "trace", thickness: 0.25 } : { arrows: true };
      model.setStyle({}, shown ? { cartoon: { colorfunc, ...shape } } : {});
      if (shown && sideChains.checked) {
        const stick = { colorfunc, radius: 0.18 };
        model.setStyle({ atom: ["N", "C", "O", "OXT"], invert: true }, { stick }, true);
      }
    });
    for (const keys of document.querySelectorAll("[data-colouring]")) {
      keys.hidden = keys.dataset.colouring !== colouring.value;
    }
    viewer.render();
  }

  viewer.setHoverDuration(50);
  document.getElementById("reset").addEventListener("click", () => viewer.setView(firstView));
  document.addEventListener("change", draw);
  draw();
  stage.dataset.drawn = "";
})();
