"""Many inputs over threads, processes and ranks. No other package reads SLURM's or torchrun's variables."""
