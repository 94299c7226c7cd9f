"""Other replay libraries, set up to do the same work as jaxreplay."""
