"""Runs step plans on one device: batch building, graph replay and sampling."""
