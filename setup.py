"""The package and its dependencies. requirements.txt pins the versions that are tested."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent

# We use private parts of deepspeed, pytorch-lightning and torch, so each ends at the last minor
# release that the tests have passed on. docs/architecture.md lists those parts.
REQUIRED = [
    "biopython>=1.83",
    "charset-normalizer>=3.5",
    "deepspeed>=0.19,<0.21; sys_platform == 'linux'",
    "dm-tree>=0.1.8",
    "gemmi>=0.7.5",
    "ihm>=2.0",
    "jaxtyping>=0.3",
    "jinja2>=3.1",
    "matplotlib>=3.8",
    "ml-collections>=1.0",
    "modelcif>=1.2",
    "msgspec>=0.19",
    "numpy>=2.0",
    "pyhmmer>=0.12",
    "pyopal>=0.7.3",
    "pytorch-lightning>=2.6,<2.7",
    "requests>=2.32",
    "safetensors>=0.5",
    "scipy>=1.13",
    "scoring-matrices>=0.3",
    "torch>=2.11,<2.15",
    "tqdm>=4.66",
    "urllib3>=2.0",
]
EXTRAS = {
    "relax": ["openmm>=8.2", "pdbfixer>=1.12"],
    "triton": ["triton>=3.6; sys_platform == 'linux'"],
    "tensorboard": ["tensorboard>=2.17"],
    "wandb": ["wandb>=0.19"],
}

if __name__ == "__main__":
    setup(
        name="openfold",
        version=re.findall(r'__version__ = "(.+)"', (ROOT / "openfold/__init__.py").read_text())[0],
        description="An independent, trainable implementation of AlphaFold2 in PyTorch",
        long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
        long_description_content_type="text/markdown",
        license="Apache-2.0",
        license_files=["LICENSE", "NOTICE"],
        packages=find_packages(include=["openfold", "openfold.*"]),
        include_package_data=True,
        python_requires=">=3.11",
        install_requires=REQUIRED,
        extras_require=EXTRAS,
        entry_points={"console_scripts": ["openfold = openfold.cli.main:main"]},
        classifiers=[
            "Intended Audience :: Science/Research",
            "Operating System :: MacOS",
            "Operating System :: POSIX :: Linux",
            "Programming Language :: Python :: 3 :: Only",
            "Topic :: Scientific/Engineering :: Bio-Informatics",
        ],
    )
