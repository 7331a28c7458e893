"""The optional TPU compiler. Where it is installed it decides what compiles, and its schedules give a step's cycles."""
