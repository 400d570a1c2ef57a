"""Data set classes as users write them for `data.custom_cls`."""

import pandas
import torch
from verl.utils.dataset.rl_dataset import RLHFDataset


class FromAList(torch.utils.data.Dataset):
    def __init__(self, data_files, **_):
        self.rows = pandas.read_parquet(data_files).to_dict("records")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        prompt = [dict(message) for message in self.rows[index]["prompt"]]
        return {"raw_prompt": prompt, "hint": "w1", "index": index, "dummy_tensor": torch.zeros(1)}


class FromPandas(FromAList):
    def __init__(self, data_files, **_):
        super().__init__(data_files)
        self.dataframe = pandas.DataFrame(self.rows)


class WithMadeUpRows(RLHFDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"hint": "w1"}


class WithAnswers(RLHFDataset):
    def __getitem__(self, number):
        row = super().__getitem__(number)
        return row | {"echo": row["raw_prompt"][-1]["content"]}
