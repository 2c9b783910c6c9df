"""Small tokenizers, trained here, with the pipeline of each model family."""

import json
import random
import re
from functools import cache

from conftest import from_hub
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5_WORDS

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K_WORDS = re.sub(r"(?<=M}][+*])(?=\|)", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?", TEKKEN_WORDS).replace(
    r"|\p{N}|", r"|\p{N}{1,3}|"
)
DEEPSEEK_SPLITS = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
SPECIAL = [
    *["<unk>", "<s>", "</s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]"],
    *["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
]
WORDS = "the then there The THE weave weaver warp weft loom thread and a I'm it's WE'LL don't"
FRAGMENTS = [
    *WORDS.split(),
    *[" " + word for word in WORDS.split()],
    *[" ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\u180e", "\x85"],
    *[".", ",", "!?", "...", "'", '"', "-", "_", "/", "<", "|>", "$", "，", "。", "“", "▁"],
    *["1", "23", "4567", "½", "٣", "café", "cafe\u0301", "a\u0323\u0307", "\u0958", "ﬁ", "İ", "ſ"],
    *[
        "日本語",
        "한국어",
        "\u1112\u1161\u11ab",
        "Привет",
        "שלום",
        "हिन्दी",
        "🧶",
        "👩‍🔧",
        "\x00",
        "\x1c",
    ],
]
RARE = ["Ω", "𝔘", "\x04", "ß", "zq", "<think>", "<left>", "<right>", "solo", "Mixed Up", *SPECIAL]


def random_text(seed, fragments, pool=FRAGMENTS + RARE):
    return "".join(random.Random(seed).choices(pool, k=fragments))


def train(pre_tokenizer, **options):
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = BpeTrainer(vocab_size=700, show_progress=False, **options)
    tokenizer.train_from_iterator([random_text(0, 5000, FRAGMENTS)], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def assemble(model, normalizer, pre_tokenizer, decoder, template=None):
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(
        [
            AddedToken("<think>", normalized=False),
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("solo", single_word=True, normalized=False),
            AddedToken("Mixed Up", normalized=True),
        ]
    )
    if template:
        ids = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
        tokenizer.post_processor = processors.Sequence(
            [
                processors.ByteLevel(trim_offsets=False),
                processors.TemplateProcessing(template, special_tokens=ids),
            ]
        )
    return tokenizer


def byte_level(*splits, normalizer=None, template=None, ignore_merges=False, **options):
    options.setdefault("add_prefix_space", False)
    pre_tokenizer = pre.Sequence([*splits, pre.ByteLevel(**options)])
    vocab, merges = train(pre_tokenizer, initial_alphabet=pre.ByteLevel.alphabet())
    vocab["zq"] = len(vocab)  # No merge makes it.
    model = BPE(vocab, merges, ignore_merges=ignore_merges)
    return assemble(model, normalizer, pre_tokenizer, decoders.ByteLevel(), template)


def by_pattern(words, **options):
    return byte_level(pre.Split(Regex(words), "isolated"), use_regex=False, **options)


def sentencepiece(normalizer=None, pre_tokenizer=None, decoder=None, byte_fallback=True):
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab, merges = train(pre.Metaspace(), special_tokens=first)
    vocab["▁▁"] = len(vocab)
    merges.append(("▁", "▁"))
    model = BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=byte_fallback)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoder or decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return assemble(model, normalizer, pre_tokenizer, decoder, "<s> $A")


FAMILIES = {
    "gpt2": byte_level,
    "smollm": lambda: byte_level(pre.Digits(individual_digits=True)),
    "llama3": lambda: by_pattern(LLAMA3_WORDS, template="<s> $A", ignore_merges=True),
    "qwen": lambda: by_pattern(LLAMA3_WORDS.replace("{1,3}", ""), normalizer=normalizers.NFC()),
    "tekken": lambda: by_pattern(TEKKEN_WORDS, template="<s> $A </s>", ignore_merges=True),
    "llama2": lambda: sentencepiece(
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
    "mistral": lambda: sentencepiece(None, pre.Metaspace(prepend_scheme="first", split=False)),
    "qwen3.5": lambda: by_pattern(QWEN3_5_WORDS, normalizer=normalizers.NFC()),
    "gpt-oss": lambda: by_pattern(O200K_WORDS, ignore_merges=True),
    "granite": lambda: byte_level(
        pre.Split(Regex(LLAMA3_WORDS), "removed", invert=True), use_regex=False
    ),
    "deepseek": lambda: byte_level(
        *(pre.Split(Regex(words), "isolated") for words in DEEPSEEK_SPLITS), use_regex=False
    ),
    "gemma": lambda: sentencepiece(
        normalizers.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous")
    ),
    # No family has these, but a tokenizer trained at home may.
    "prefix-space": lambda: byte_level(normalizer=normalizers.NFD(), add_prefix_space=True),
    "unknown": lambda: sentencepiece(
        normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()]),
        pre.Metaspace(),
        decoders.Metaspace(),
        byte_fallback=False,
    ),
    "splits": lambda: byte_level(
        pre.Punctuation("merged_with_previous"),
        pre.Split("\n", "merged_with_next"),
        pre.Split(Regex(r"[^\t]"), "contiguous", invert=True),
        pre.Digits(),
        pre.WhitespaceSplit(),
        normalizer=normalizers.Sequence(
            [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), "-"), normalizers.NFKD()]
        ),
        use_regex=False,
    ),
}


@cache
def family(name):
    return FAMILIES[name]()


def write_folder(folder, name, model_type="llama", **config):
    """A model folder with a family's tokenizer."""
    folder.mkdir(exist_ok=True)
    family(name).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def hub_tokenizer(name):
    return from_hub(name, "tokenizer*.json", "config.json")
