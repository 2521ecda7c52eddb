"""Device code that kernels share. Importing any module here imports CuTeDSL."""
