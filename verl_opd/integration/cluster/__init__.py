"""What the processes of a run ask of Ray, and tell each other through it.

`reservations` wraps verl's pools, because verl takes 2 or 3 CPUs for a GPU, places a narrow pool before a wide one, and
fails where it could wait. It wraps TransferQueue, whose nine actors take a CPU each, and whose controller has one name
for all jobs of a cluster.
"""
