"""Offline batch generation."""
