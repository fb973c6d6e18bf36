"""CPU kernels, written as TIR with their tiling, vectors and threads spelled out."""
