"""Reduce the fitted neural network to a form."""

from stackrun.model.fit import Model
from stackrun.model.network import Network, PeriodicEmbedding


def reduce_net(model: Model) -> Network:
    net = model.estimator
    frequencies, phases, weights, *dense = net.get_layers(model.predict_options.get("epoch"))
    embedding = PeriodicEmbedding(net.embedded_, float(net.wave_scale), frequencies, phases, weights)
    return Network(
        list(zip(dense[::2], dense[1::2], strict=True)),
        "relu",
        "softmax" if model.class_count else "identity",
        clips_inputs=True,
        embedding=embedding if len(net.embedded_) else None,
    )
