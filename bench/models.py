"""Pretrained models as programs of the suite. They need `transformers`."""

import functools

import torch
from programs import Program

LANGUAGE, VISION = "distilbert/distilgpt2", "microsoft/resnet-50"
NEW_TOKENS = 16
MODELS = {}


def model(build):
    MODELS[build.__name__] = build
    return build


def load(kind, name, trains):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network = getattr(transformers, kind).from_pretrained(name).train(trains)
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # Inductor draws other random numbers, so its results would differ.
    return network.requires_grad_(trains)


def of_network(network, function, *inputs, **fields):
    """The weights are listed among the arguments, to be counted and differentiated."""
    return Program(
        lambda inputs, weights: function(*inputs),
        (inputs, list(network.parameters())),
        **{"trains": network.training, "flops": None, "tolerance": 1e-3, **fields},
        network=None if network.training else network,
    )


def language(trains=False):
    return load("AutoModelForCausalLM", LANGUAGE, trains)


def vision(trains=False):
    return load("AutoModelForImageClassification", VISION, trains)


@model
def model_distilgpt2(ops, n):
    network, tokens = language(), torch.randint(50_000, (n(1), 128))
    return of_network(network, lambda ids: network(ids, use_cache=False).logits, tokens)


@model
def model_distilgpt2_train(ops, n):
    network, tokens = language(trains=True), torch.randint(50_000, (n(1), 64))
    return of_network(network, lambda ids: network(ids, labels=ids, use_cache=False).loss, tokens)


@model
def model_distilgpt2_train_one_graph(ops, n):
    """Unless told its loss, the model logs a warning. At that graph break Dynamo starts over."""
    network, tokens = language(trains=True), torch.randint(50_000, (n(1), 64))
    network.loss_type = "ForCausalLM"
    return of_network(network, lambda ids: network(ids, labels=ids, use_cache=False).loss, tokens)


@model
def model_distilgpt2_generate(ops, n):
    """The prompt runs in eager and each further token compiled, as transformers does on a GPU."""
    network, prompt = language(), torch.randint(50_000, (n(1), 8))
    forward, weights = network.forward, list(network.parameters())

    def driver(step):
        @functools.wraps(forward)
        def choose(**inputs):
            return (step if inputs["input_ids"].size(1) == 1 else forward)(**inputs)

        network.forward = choose
        return lambda prompt, weights: (
            network.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                do_sample=False,
                min_new_tokens=NEW_TOKENS,
                max_new_tokens=NEW_TOKENS,
                cache_implementation="static",
                disable_compile=True,
                output_logits=True,
                return_dict_in_generate=True,
            ).logits
        )

    rereads = (NEW_TOKENS - 1) * sum(each.nbytes for each in weights)
    return Program(forward, (prompt, weights), driver=driver, extra_bytes=rereads, tolerance=1e-3)


@model
def model_minilm(ops, n):
    network = load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", trains=False)
    return of_network(network, lambda ids: network(ids)[0], torch.randint(30_000, (n(4), 48)))


@model
def model_whisper_encoder(ops, n):
    network = load("AutoModel", "openai/whisper-tiny", trains=False).encoder
    return of_network(network, lambda sound: network(sound)[0], torch.randn(n(1), 80, 3000))


@model
def model_resnet50(ops, n):
    network = vision()
    return of_network(network, lambda x: network(x).logits, torch.randn(n(1), 3, 224, 224))


@model
def model_resnet50_train(ops, n):
    network, images = vision(trains=True), torch.randn(n(4), 3, 128, 128)
    labels = torch.randint(1000, images.shape[:1])
    loss = lambda x, y: network(x, labels=y).loss
    # Single gradients are ill-conditioned: eager's own move by 15% without oneDNN.
    return of_network(network, loss, images, labels, tolerance=0.1, norm=2)
