"""Train a small click model, calibrate it, and save it as TorchScript."""

import argparse
import json
import math
import sys
from pathlib import Path

import torch
from dlrm.atomic_files import read_atomic_files
from dlrm.data import Batch, ClickData, DataError
from dlrm.generate import generate_tables
from dlrm.model import ClickModel
from dlrm.report import calibrate_with_sklearn, print_scores, score
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

import embmods

BATCH_SIZE = 1024
NEGATIVES_KEPT = 0.4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a folder of RecBole's atomic files (default: generated data)")
    add("--out", type=Path, default=Path("out"), help="the folder for the results (default: out)")
    add("--device", default="cpu", help="where to train, such as cuda (default: cpu)")
    add("--epochs", type=int, default=8, help="passes over the training data (default: 8)")
    add("--click-rating", type=float, default=4, help="the lowest rating of a click (default: 4)")
    add("--seed", type=int, default=0, help="seeds the weights and the sampling (default: 0)")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs is {args.epochs}, expected 1 or more")
    try:
        args.device = torch.empty(0, device=args.device).device
    except (AssertionError, RuntimeError) as error:  # a torch without CUDA asserts
        parser.error(f"--device {args.device} cannot be used: {error}")
    return args


def train(model: ClickModel, data: ClickData, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=epochs)
    for _ in tqdm(range(epochs), desc="training", unit="epoch"):
        # Each epoch keeps every click, but only a share of the other examples.
        kept = data.train[data.clicks[data.train] | (torch.rand(len(data.train)) < NEGATIVES_KEPT)]
        for examples in kept[torch.randperm(len(kept))].split(BATCH_SIZE):
            logits = model.logits(*data.batch(examples))
            loss = binary_cross_entropy_with_logits(logits, data.labels(examples))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()


def logits_of(model: ClickModel, data: ClickData, examples: Tensor) -> Tensor:
    return torch.cat([model.logits(*data.batch(part)) for part in examples.split(BATCH_SIZE)])


@torch.no_grad()
def calibrate_and_score(model: ClickModel, data: ClickData) -> dict[str, dict[str, float]]:
    logits, labels = logits_of(model, data, data.validation), data.labels(data.validation)
    # Unlike the training batches, the validation split has all its negatives.
    model.calibration.update(logits, labels, downsampled=False)

    held_out = logits_of(model, data, data.test)
    predictions = {
        "raw": held_out.sigmoid(),
        "shifted": (held_out + math.log(NEGATIVES_KEPT)).sigmoid(),
        "calibrated": model.calibration(held_out),
    }
    for method in ("isotonic", "sigmoid"):
        predictions[method] = calibrate_with_sklearn(method, logits, labels, held_out)
    return {name: score(p, data.labels(data.test)) for name, p in predictions.items()}


@torch.no_grad()
def save_and_check(model: ClickModel, batch: Batch, out: Path) -> None:
    expected = model(*batch)
    torch.jit.script(model).save(out / "model.pt")
    torch.testing.assert_close(torch.jit.load(out / "model.pt")(*batch), expected)
    print(f"The reloaded model predicts the same for {len(expected):,} held-out examples.")
    torch.save({**batch._asdict(), "expected": expected}, out / "sample.pt")  # for serve_cpp


def main() -> None:
    args = parse_arguments()
    try:
        tables = read_atomic_files(args.data, args.click_rating) if args.data else generate_tables()
        data = ClickData(tables, args.device)
        args.out.mkdir(parents=True, exist_ok=True)
    except (DataError, OSError) as error:
        sys.exit(f"error: {error}")
    print(
        f"{tables.source}: {len(data.clicks):,} examples, {data.clicks.float().mean():.1%} clicks"
    )

    torch.manual_seed(args.seed)
    num_features = len(data.users.features), len(data.items.features)
    model = ClickModel(data.num_tokens, *num_features, NEGATIVES_KEPT).to(args.device)
    train(model, data, args.epochs)
    model.eval()
    scores = calibrate_and_score(model, data)
    print_scores(scores)

    save_and_check(model, data.batch(data.test[:BATCH_SIZE]), args.out)
    (args.out / "metrics.json").write_text(json.dumps(scores, indent=2) + "\n")
    embmods.plot_reliability(model.calibration).savefig(args.out / "reliability.png")
    print(f"Wrote model.pt, sample.pt, metrics.json and reliability.png to {args.out}")


if __name__ == "__main__":
    main()
