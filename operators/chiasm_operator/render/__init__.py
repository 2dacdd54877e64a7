"""Pure functions from a VisionService to the objects that it owns."""
