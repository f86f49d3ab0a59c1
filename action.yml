name: Set up ferroce
description: Installs ferroce, and gives every later step of the job a software RDMA device.

inputs:
  tarball:
    description: >-
      The path or URL of a tarball that .ci/package has written. Without one, cargo builds the revision that this
      action is taken from, which takes minutes.
    default: ""
  options:
    description: Device options, as for `ferroce env`. For example, `--name mlx5_0 --nics 2`.
    default: ""
  device:
    description: With `false`, ferroce is only installed, and a step gets the device from `ferroce run`.
    default: "true"

runs:
  using: composite
  steps:
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/packaging/action"'
      env:
        INPUT_TARBALL: ${{ inputs.tarball }}
        INPUT_OPTIONS: ${{ inputs.options }}
        INPUT_DEVICE: ${{ inputs.device }}
