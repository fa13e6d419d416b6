"""Boxes, keypoints, masks and flow, which follow the geometric operations on their image."""
