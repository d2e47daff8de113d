"""What the operators share: argument checks, the choice of implementation, scratch memory."""
