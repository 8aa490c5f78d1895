"""Every file that spillover writes, as a validated record with its version. Nothing here imports torch."""
