import argparse
import json
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from spectra.data import Spectra
from spectra.model import VAE
from spectra.trainer import Trainer


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("config.json"))
    parser.add_argument("--outdir", type=Path, default=Path("runs/vae"))
    args = parser.parse_args()
    cfg = argparse.Namespace(**json.loads(args.config.read_text()))

    torch.set_num_threads(1)
    torch.manual_seed(cfg.seed)
    loader = DataLoader(
        Spectra(cfg.samples, cfg.channels),
        cfg.batch_size,
        shuffle=True,
        drop_last=True,
        generator=torch.Generator().manual_seed(cfg.seed),
    )
    trainer = Trainer(VAE(cfg.channels, cfg.latent), loader, cfg)
    history = trainer.fit()

    args.outdir.mkdir(parents=True, exist_ok=True)
    (args.outdir / "history.json").write_text(json.dumps(history))
    print("weight norm", f"{sum(p.norm().item() for p in trainer.model.parameters()):.5f}")


if __name__ == "__main__":
    main()
