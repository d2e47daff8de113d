"""`dsa-backend bench`: checks the operators, then times them beside the installed peers."""
