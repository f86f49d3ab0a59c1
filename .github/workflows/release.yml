name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/package
      - name: The tag is the version
        if: github.ref_type == 'tag'
        run: ls "target/dist/ferroce-${GITHUB_REF_NAME#v}-x86_64-linux.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist

  crates:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run crates

  install:
    needs: packages
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: target/dist
      - run: sudo apt-get update && sudo apt-get install -y debootstrap debian-archive-keyring ibverbs-utils
      - run: sudo packaging/check-install
      - run: cp target/dist/*-"$(uname -m)"-linux.tar.gz ferroce.tar.gz
      - uses: ./
        with:
          tarball: ferroce.tar.gz
          options: --name mlx5_0
      - name: A later step has the device
        run: ibv_devinfo -d mlx5_0

  draft:
    needs: [install, crates]
    if: github.ref_type == 'tag'
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --notes "See docs/changelog.md."
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
