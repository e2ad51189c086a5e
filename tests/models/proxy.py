"""An object that reads as another, but for some attributes."""


class Proxy:
    def __init__(self, original, /, **overrides):
        vars(self).update(overrides, _original=original)

    def __getattr__(self, name):
        return getattr(self._original, name)
