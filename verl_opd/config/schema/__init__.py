"""The keys that the presets add. `make keys` writes their YAML defaults and their page of the manual from `keys`."""
