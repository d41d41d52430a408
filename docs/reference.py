"""Build the API reference from the docstrings: python docs/reference.py FOLDER"""

import sys
import warnings
from pathlib import Path

from pdoc import doc, render

import biggae

# What users may rely on. The classes' other methods are for biggae itself.
METHODS = {
    *("embeddings", "score", "recommend", "similar", "match"),
    *("fit", "transform", "fit_transform", "vectors", "evaluate", "save", "load", "trained_"),
    *("encode", "decode", "loss", "posterior"),
}

if __name__ == "__main__":
    vars(biggae).update({name: getattr(biggae, name) for name in biggae.__all__})  # the lazy ones
    warnings.filterwarnings("error", module="pdoc")  # it only warns of what it cannot resolve
    render.configure(show_source=False, search=False)
    modules = {module.__name__: doc.Module(module) for module in (biggae, biggae.models)}
    for name, module in modules.items():
        shown = [member for member in module.own_members if member.kind != "module"]
        for cls in module.classes:
            kept = METHODS | ({"__init__"} if cls.name != "TrainedModel" else set())
            for hidden in cls.members.keys() - kept:
                del cls.members[hidden]
            shown += [member for member in cls.own_members if member.name in METHODS]
        if bare := [member.fullname for member in shown if not member.docstring]:
            sys.exit(f"these need a docstring: {', '.join(bare)}")
        page = Path(sys.argv[1], *name.split(".")).with_suffix(".html")
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(render.html_module(module, modules), encoding="utf-8")
