from torch import optim


class Trainer:
    def __init__(self, model, loader, cfg):
        self.model, self.loader, self.epochs = model, loader, cfg.epochs
        self.opt = optim.Adam(model.parameters())
        self.sched = optim.lr_scheduler.OneCycleLR(self.opt, cfg.lr, total_steps=cfg.epochs * len(loader))

    def step(self, batch):
        recon, kl = self.model(batch["noisy"])
        loss = (recon - batch["clean"]).square().sum(-1).mean() + 0.05 * kl
        self.opt.zero_grad()
        loss.backward()
        self.opt.step()
        self.sched.step()
        return loss.item()

    def fit(self):
        history = []
        for epoch in range(self.epochs):
            losses = [self.step(batch) for batch in self.loader]
            history.append(sum(losses) / len(losses))
            print(f"[{epoch + 1}/{self.epochs}] loss {history[-1]:.5f}")
        return history
