import os


class MakesAFolder:
    """Unpickling this runs code, which leaves a folder to show it."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
