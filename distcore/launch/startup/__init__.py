"""The folder that is put on a rank's ``PYTHONPATH``, for Python to find ``sitecustomize``. Put nothing else in it."""
