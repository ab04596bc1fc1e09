"""This folder is on the path of a rank's children, so it holds no other module."""
