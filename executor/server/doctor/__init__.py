"""`executor doctor`: tries each protection on this host."""
