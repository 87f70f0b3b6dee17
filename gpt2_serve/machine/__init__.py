"""What this machine offers a process: its cores, memory and folders."""
