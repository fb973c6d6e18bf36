"""The functions and types that `import qplan` offers. Each imports only what its call needs."""
