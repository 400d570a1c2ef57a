"""The boundary: verl's config comes in, and a checked, typed and frozen `RunSpec` goes out."""
