"""SFT and DPO in plain PyTorch, on the batches that a recipe draws. It shares no code with the recipes.

Each row is run alone, so nothing here depends on padding or masks.
"""

import copy
import json

import numpy as np
import torch
import torch.nn.functional as F


def losses(method, model, logits_of, tokenizer, data, *, steps, batch_size, learning_rate, beta=0.1, seed=0):
    """Train `model` in place on the conversations in the file `data`, and return each step's loss."""
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    generator, order = np.random.default_rng(seed), []
    while len(order) < steps * batch_size:
        order += generator.permutation(len(rows)).tolist()
    model.eval()
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0)

    def log_likelihoods(model, row, column):
        """Of each token of the assistant's turn."""
        answer = {"role": "assistant", "content": row[column]}
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)
        whole = tokenizer.apply_chat_template([*row["prompt"], answer], tokenize=False)
        first, second = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, whole[len(prompt) :]))
        logits = logits_of(model, torch.tensor([first + second]))[0, len(first) - 1 : -1]
        return -F.cross_entropy(logits, torch.tensor(second), reduction="none")

    def margin(model, row):
        return log_likelihoods(model, row, "chosen").sum() - log_likelihoods(model, row, "rejected").sum()

    found = []
    for step in range(steps):
        batch = [rows[index] for index in order[step * batch_size : (step + 1) * batch_size]]
        if method == "sft":
            loss = -torch.cat([log_likelihoods(model, row, "completion") for row in batch]).mean()
        else:
            gains = torch.stack([margin(model, row) - margin(reference, row) for row in batch])
            loss = -F.logsigmoid(beta * gains).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        found.append(loss.item())
    return found
