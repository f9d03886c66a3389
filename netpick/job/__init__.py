"""Configures one job: joins the rendezvous, runs the probe loop, and computes the edits or falls back."""
