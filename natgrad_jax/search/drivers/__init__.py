"""The two loops over generations: one compiled program, and a loop on the host."""
