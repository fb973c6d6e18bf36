"""What the compiler needs of the build machine: its CPU, temporary folders and file locks."""
