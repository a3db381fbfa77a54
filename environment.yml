# In the repository: conda env create -f environment.yml && conda activate openfold
name: openfold
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -r requirements.txt
      - -e .[relax]
