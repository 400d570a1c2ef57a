"""`verl-opd export`: a checkpoint's student as a model folder that can be published."""
