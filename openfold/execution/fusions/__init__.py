"""Stand-ins for whole layers. Each is used only while its layer is the one it was written for."""
