"""Makes the site show a docstring's `Example:` as code. Griffe does that only for `Examples:`."""

import re

import griffe


class Examples(griffe.Extension):
    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
