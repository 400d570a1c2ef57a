#!/bin/sh
# Puts one tree of verl into FOLDER/verl, for PYTHONPATH: a release from PyPI, or else a commit of REPOSITORY.
set -eu
version=$1 repository=$2 folder=$3
mkdir -p "$folder"
scratch=$(mktemp -d "$folder/partial.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
case $version in
*.*)
    "${PYTHON:-python3}" -m pip install --no-deps --target "$scratch" "verl==$version"
    ;;
*)
    git init --quiet --bare "$scratch/git"
    git --git-dir "$scratch/git" fetch --quiet --depth 1 "$repository" "$version"
    git --git-dir "$scratch/git" archive --output "$scratch/verl.tar" FETCH_HEAD verl
    tar -xf "$scratch/verl.tar" -C "$scratch"
    ;;
esac
# A release also has the packages `tests` and `scripts`, which would hide ours.
mv "$scratch/verl" "$folder/verl"
