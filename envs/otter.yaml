# What the jobs import, for `snakemake --sdm conda`. Conda takes a CUDA build of torch where it sees a
# driver; on a login node without one, set CONDA_OVERRIDE_CUDA first (docs/cluster.md).
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=2.13
  - aiohttp=3
  - filelock
  - h5py=3
  - huggingface_hub
  - matplotlib-base=3
  - netcdf4=1
  - numpy=2
  - pandas
  - platformdirs
  - psutil
  - pydantic=2
  - python-eccodes=2
  - pyyaml=6
  - safetensors
  - scipy>=1.15
  - seaborn-base=0.13
  - tenacity
  - tqdm=4
  - typer
  - xarray
  - zarr=3
  - pip
  - pip:   # conda-forge's builds of these need another protobuf than its pytorch does
      - gcsfs
      - tensorboard>=2,<3
