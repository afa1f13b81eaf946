"""What any program needs of its machine: files, hardware, processes, errors and printing."""
