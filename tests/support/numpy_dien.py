"""The equations in float64, one user and one candidate at a time, with no padding anywhere.

It shares only the weights with the product, so it checks PyTorch and ONNX Runtime alike.
"""

import numpy as np
from scipy.special import erf


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def prelu(x, alpha):
    return np.where(x > 0, x, alpha * x)


def bounded_exp(logits):
    return np.exp(3 * np.tanh(logits / 3))


class NumpyDIEN:
    """As in the paper, e is the behaviors' vectors, h the interest states and a the attention."""

    def __init__(self, run):
        self.config = run.config.model
        self.codes, self.vectors = run.catalog.codes, run.catalog.vectors
        spec = run.encoders.spec
        self.next_item, self.labels = spec.task == "next_item", len(spec.labels) or 1
        self.basket_size, self.signals = spec.basket_size, spec.signal_columns
        self.similarity = self.next_item or self.config.similarity
        self.w = {name: value.double().numpy() for name, value in run.model.state_dict().items()}

    def grid(self, history, lengths, candidates, profile=None, context=None, signals=None, **steps):
        """Every output of the model, by name. `steps` may have events, gaps and ages."""
        scores, lift = np.zeros((*candidates.shape, self.labels)), np.zeros(candidates.shape)
        count = min(self.config.evolution_steps or history.shape[1], history.shape[1])
        attention = np.zeros((*candidates.shape, count))
        interests = []
        for user, length in enumerate(lengths):
            own_steps = {name: values[user, :length] for name, values in steps.items()}
            e, ages = [self.item(item) for item in history[user, :length]], own_steps.get("ages")
            added = [self.event(own_steps, t) for t in range(length)]
            h = self.extract([x + extra for x, extra in zip(e, added, strict=True)])
            e, added, h, length = e[-count:], added[-count:], h[-count:], min(length, count)
            ages = None if ages is None else ages[-count:]
            own = [] if profile is None else self.fields("profile", profile[user])
            if self.next_item:
                interests.append(self.interest(e, h, own, added, ages))
            for column, item in enumerate(candidates[user]):
                others = [] if context is None else self.fields("context", context[user, column])
                if self.config.signals:
                    others.append(self.standardized(signals[user, column]))
                logit, attention[user, column, :length] = self.logit(
                    e, added, h, self.item(item), own + others, ages
                )
                if self.next_item:
                    lift[user, column], logit = self.rank(
                        interests[-1], item, logit[0], signals[user, column], length
                    )
                if "uncounted_shift" in self.w:
                    logit = logit + (1 - signals[user, column, 0]) * self.w["uncounted_shift"]
                scores[user, column] = sigmoid(logit)
        more = {"lift": lift, "interest": np.array(interests)} if self.next_item else {}
        more |= {"probabilities": scores} if self.labels > 1 else {}
        return {"scores": scores[..., 0], "attention": attention, **more}

    def standardized(self, signals):
        low, high, center, scale = (
            self.w[f"standardize.{name}"] for name in ("low", "high", "center", "scale")
        )
        return (signals.clip(low, high) - center) * scale

    def event(self, steps, t):
        """What step t's features and gap add to its item's vector."""
        vectors = self.fields("events", steps["events"][t]) if "events" in steps else []
        if "gaps" in steps:
            vectors.append(self.w["events.gaps"][steps["gaps"][t]])
        return sum(vectors)

    def wait(self, ages):
        return self.w["ages.of_wait"][ages[-1] if len(ages) else 0]

    def logit(self, e, added, h, target, others, ages):
        """The head's logits for one target, and the attention."""
        similarity = np.array([x @ target / 4 for x in e])
        bias = similarity if self.similarity else 0
        if ages is not None:
            bias = bias + self.w["ages.of_step"][ages, 1]
            others = [self.wait(ages), *others]
        if "narrow.weight" in self.w:
            h = [np.tanh(self.linear("narrow", x / len(x) ** 0.5)) for x in h]
        a = self.attend(h, target, bias)
        state = self.evolve(h, a)
        features = [state, target]
        if self.config.head_extras == "history_sum":
            total = sum(e, np.zeros_like(target))
            features += [total, total * target]
        if self.config.head_extras == "attended":
            total = sum((w * (x + y) for w, x, y in zip(a, e, added, strict=True)), 0 * target)
            features += [total, total * target]
        if self.similarity:
            evolved = self.linear("matches.project", state) @ target / 4
            features.append([similarity[-1:].sum(), similarity @ a, evolved])
        return self.head(np.concatenate(features + others)), a

    def interest(self, e, h, profile, added, ages):
        vector = np.zeros(self.config.embedding_size)
        if e:
            weights = 1 / (np.arange(len(e))[::-1] + self.basket_size)
            if "interest.weigh_event.weight" in self.w:
                weights *= bounded_exp(np.array(added) @ self.w["interest.weigh_event.weight"][0])
            if ages is not None:
                weights *= bounded_exp(self.w["ages.of_step"][ages, 0])
                vector += self.linear("interest.of_wait", self.wait(ages))
            vector += weights @ e / (weights.sum() + 1e-4) + self.linear("interest.project", h[-1])
        if profile:
            vector += self.linear("interest.of_profile", np.concatenate(profile))
        length = np.exp(1.6 * np.tanh(5 * self.w.get("interest.sharpness", 0)))
        return length * vector / np.sqrt(vector @ vector + 1e-4)

    def rank(self, interest, item, correction, signals, length):
        """The lift as a probability, and the score's logit."""
        named = dict(zip(self.signals, signals, strict=True))
        affinity = interest @ self.item(item) / 4 / 0.14
        if not (named["is_trained"] or named["is_described"]):
            affinity = correction = 0
        logits = []
        if named["has_events"] or named["seen"]:
            x = np.concatenate([[affinity, correction if length else 0], signals])
            x = x.clip(self.w["ranker.low"], self.w["ranker.high"])
            x = (x - self.w["ranker.center"]) * self.w["ranker.scale"]
            hidden = np.tanh(self.linear("ranker.hidden", x))
            logits += [*self.linear("ranker.linear", x) + self.linear("ranker.output", hidden)]
        if named["is_described"] and not named["is_trained"]:
            logits += [*self.w["ranker.prior_slope"] * affinity + self.w["ranker.prior_bias"]]
        logit = max(*logits, -25) if logits else -30
        return sigmoid(logit - named["popularity"]), logit

    def item(self, index):
        vectors = []
        for field, codes in enumerate(self.codes):
            table = f"items.fields.tables.{field}"
            if field not in self.vectors:
                known = [code for code in codes[index] if code] or [0]
                vectors.append(self.w[f"{table}.weight"][known].mean(axis=0))
            elif codes[index, 0]:
                given = self.vectors[field][index].astype(float)
                vectors.append(
                    self.linear(f"{table}.project", given) * min(8 / len(given) ** 0.5, 1)
                )
            else:
                vectors.append(self.w[f"{table}.unknown"])
        if self.similarity:
            return 4 * sum(vectors) / np.linalg.norm(sum(vectors))
        return np.concatenate(vectors)

    def fields(self, group, codes):
        return [self.w[f"{group}.tables.{field}.weight"][code] for field, code in enumerate(codes)]

    def linear(self, name, x):
        return self.w[f"{name}.weight"] @ x + self.w.get(f"{name}.bias", 0)

    def gates(self, from_input, h, recurrent, recurrent_bias):
        """The update gate u and the proposed state c of one GRU step."""
        (x_r, x_u, x_c), (u_r, u_u, u_c) = np.split(from_input, 3), np.split(recurrent, 3)
        b_r, b_u, b_c = np.split(recurrent_bias, 3)
        r = sigmoid(x_r + u_r @ h + b_r)
        u = sigmoid(x_u + u_u @ h + b_u)
        if self.config.reset_gate == "after":
            return u, np.tanh(x_c + r * (u_c @ h + b_c))
        return u, np.tanh(x_c + u_c @ (r * h) + b_c)

    def layer_norm(self, name, x):
        normalized = (x - x.mean()) / np.sqrt(x.var() + 1e-5)
        return normalized * self.w[f"{name}.weight"] + self.w[f"{name}.bias"]

    def extract(self, sequence):
        if "block.project.weight" not in self.w:
            return self.recur(sequence)
        inputs, states = [self.layer_norm("normalize", x) for x in sequence], []
        for x, h in zip(inputs, self.recur(inputs), strict=True):
            joined = self.layer_norm("block.norms.0", x + self.linear("block.project", h))
            hidden = self.linear("block.mlp.0", joined)
            added = self.linear("block.mlp.2", hidden * (1 + erf(hidden / 2**0.5)) / 2)
            states.append(self.layer_norm("block.norms.1", joined + added))
        return states

    def recur(self, sequence):
        for layer in range({"pooled": 0, "din": 0, "two_grus": 2}.get(self.config.evolution, 1)):
            names = "weight_ih", "bias_ih", "weight_hh", "bias_hh"
            w, b, u, bu = (self.w[f"extractor.{layer}.gru.{name}_l0"] for name in names)
            h, states = np.zeros(u.shape[1]), []
            for x in sequence:
                keep, c = self.gates(w @ x + b, h, u, bu)
                h = keep * h + (1 - keep) * c
                states.append(h)
            sequence = states
        return sequence

    def attend(self, states, target, bias):
        logits = np.array([self.relevance(h, target) for h in states]) + bias
        weights = np.exp(logits - logits.max(initial=-np.inf))
        return weights / weights.sum()

    def relevance(self, h, target):
        if self.config.evolution == "pooled":
            return 0.0
        if self.config.attention == "bilinear":
            return h @ self.w["attention.project.weight"].T @ target
        q = prelu(
            self.linear("attention.query", target), self.w["attention.query_activation.weight"]
        )
        hidden = self.linear("attention.first", np.concatenate([q, h, q - h, q * h]))
        for layer in range(len(self.config.attention_sizes)):
            hidden = self.linear(f"attention.rest.{2 * layer + 1}", sigmoid(hidden))
        return hidden[0]

    def evolve(self, states, attention):
        kind, size = self.config.evolution, len(self.item(0))
        if kind not in ("pooled", "din"):
            size = self.config.state_width or size
        h = np.zeros(size)
        if kind in ("pooled", "din", "two_grus"):
            return sum((a * x for a, x in zip(attention, states, strict=True)), h)
        recurrent = self.w["evolution.from_state.weight"]
        bias = np.append(np.zeros(2 * len(h)), self.w.get("evolution.state_bias", 0 * h))
        for a, x in zip(attention, states, strict=True):
            from_input = self.linear("evolution.from_input", a * x if kind == "aigru" else x)
            u, c = self.gates(from_input, h, recurrent, bias)
            if kind == "augru":
                h = (1 - a * u) * h + a * u * c
            elif kind == "augru_reference":
                h = (1 - a) * u * h + (1 - (1 - a) * u) * c
            elif kind == "agru":
                h = (1 - a) * h + a * c
            else:
                h = (1 - u) * h + u * c
        return h

    def head(self, x):
        if self.config.head_norm:
            names = "running_mean", "running_var", "weight", "bias"
            mean, variance, scale, shift = (self.w[f"head.normalize.{name}"] for name in names)
            x = (x - mean) / np.sqrt(variance + 1e-5) * scale + shift
        for layer in range(len(self.config.head_sizes)):
            x, name = self.linear(f"head.layers.{2 * layer}", x), f"head.layers.{2 * layer + 1}"
            if self.config.activation == "prelu":
                x = prelu(x, self.w[f"{name}.weight"])
            else:
                mean, variance = (self.w[f"{name}.normalize.running_{s}"] for s in ("mean", "var"))
                p = sigmoid((x - mean) / np.sqrt(variance + 1e-8))
                x = p * x + (1 - p) * self.w[f"{name}.alpha"] * x
        return self.linear("head.output", x)[: self.labels]
