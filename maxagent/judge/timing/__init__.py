"""How long a program takes: measured on a device, or estimated from what libtpu compiled."""
