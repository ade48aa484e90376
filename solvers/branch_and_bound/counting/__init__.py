"""Model counting by branch and bound: a region is split into boxes that bounds decide."""
