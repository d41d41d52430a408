"""PyTorch-BigGraph with the settings of its LiveJournal example, from a text edge list."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np


def embed(edges: Path, dim: int) -> tuple[list[str], np.ndarray]:
    import h5py
    from torchbiggraph.config import parse_config
    from torchbiggraph.converters.import_from_tsv import convert_input_data
    from torchbiggraph.train import train

    with TemporaryDirectory(dir=edges.parent) as folder:
        config = parse_config({
            "entity_path": folder,
            "edge_paths": [folder],
            "checkpoint_path": f"{folder}/model",
            "entities": {"node": {"num_partitions": 1}},
            "relations": [{"name": "link", "lhs": "node", "rhs": "node"}],
            "dimension": dim,
            "global_emb": False,
            "num_epochs": 30,
            "lr": 0.001,
            "eval_fraction": 0.0,  # by default it withholds a twentieth of the training edges
        })  # fmt: skip
        convert_input_data(config.entities, config.relations, folder, [folder], [edges], 0, 1)
        train(config)
        with h5py.File(next(Path(folder).glob("model/embeddings_*.h5"))) as stored:
            z = stored["embeddings"][...]
        return json.loads(Path(folder, "entity_names_node_0.json").read_text()), z
