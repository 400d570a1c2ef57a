"""Workarounds for verl's faults, each with the number of its fix in `patches/` if there is one.

A repair tries verl's code on a stand-in, or looks at what that code has done, and stands aside if all is well. The few
that cannot tell safely stay on, and say why that does no harm.
"""
