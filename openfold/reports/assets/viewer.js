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
  const models = view.models.map(({ pdb, residues }) => {
    const model = viewer.addModel(pdb, "pdb");
    for (const atom of model.selectedAtoms({})) {
      const [chain, number, plddt, segment] = residues[atom.resi];
      Object.assign(atom.properties, { chain, number, plddt, place: atom.resi / residues.length });
      // 3Dmol cuts the ribbon at every poor peptide bond, which would hide an untrained model.
      atom.reschain = 2 * segment;
    }
    return model;
  });

  const colourings = {
    confidence: ({ plddt }) => (view.bands.find((b) => plddt >= b.low) ?? view.bands.at(-1)).colour,
    chain: ({ chain }) => view.chainColours[chain % view.chainColours.length],
    position: ({ place }) => new $3Dmol.Gradient.ROYGB(0, 1).valueToHex(1 - place),
  };

  function draw() {
    models.forEach((model, index) => {
      const colorfunc = (atom) => view.models[index].colour ?? colourings[colouring.value](atom.properties);
      const shown = document.querySelector(`[data-model="${index}"]`)?.checked ?? true;
      model.setStyle({}, shown ? { cartoon: { colorfunc, arrows: true } } : {});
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

  function describe({ resn, properties: { chain, number, plddt } }) {
    const residue = `Chain ${view.chainIds[chain]}, ${resn} ${number}`;
    return plddt === null ? residue : `${residue}, pLDDT ${plddt}`;
  }

  const hint = pointed.textContent;
  viewer.setHoverDuration(50);
  viewer.setHoverable(
    {},
    true,
    (atom) => (pointed.textContent = describe(atom)),
    () => (pointed.textContent = hint),
  );
  viewer.zoomTo().zoom(1.2);
  const firstView = viewer.getView();
  document.getElementById("reset").addEventListener("click", () => viewer.setView(firstView));
  document.addEventListener("change", draw);
  draw();
  stage.dataset.drawn = "";
})();
