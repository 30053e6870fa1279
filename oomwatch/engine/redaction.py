"""Remove API keys, tokens, credentials and prompts. A value that was cut off is removed to the end of the text."""

import functools
import re
from collections.abc import Mapping

from oomwatch.records.launch import REDACTED
from oomwatch.records.step import LONGEST_ID

# "token" alone is a secret; a tokenizer's special token or a figure per token is not.
_BEFORE_HARMLESS_TOKEN = "per eos bos pad unk sep cls mask first last next start end stop from image video audio"
_HARMLESS_TOKEN = "".join(f"(?<!{word}[-_ ])" for word in _BEFORE_HARMLESS_TOKEN.split())
_SECRET_WORD = (
    r"(?:(?:api|access|secret|private|account|master|auth|license)[-_ ]?keys?(?:[-_]id)?|secret|passw(?:or)?d"
    rf"|passphrase|credentials?|authorization|cookie|connection[-_]string|{_HARMLESS_TOKEN}token|(?-i:_KEY))"
)
_QUOTED = r"""(?:b?'[^'\\]*(?:\\.[^'\\]*)*'?|b?"[^"\\]*(?:\\.[^"\\]*)*"?)"""
_ESCAPED_QUOTED = r"""\\+["'][^"']*["']?"""
_ASSIGNS = r"""\\{0,8}["']?\s{0,8}[:=]\s{0,8}"""
_LIST = r"""\[[^\]]*\]?|\((?=["'])[^)]*\)?|\{(?=["'])[^}]*\}?"""
_SCHEME = r"(?:(?:bearer|basic|token)\s{1,8})?"

_SECRET_NAME = re.compile(rf"{_SECRET_WORD}$", re.I)
_SECRET_PAIR = re.compile(
    rf"""({_SECRET_WORD}(?:\ provided)?{_ASSIGNS})({_LIST}|{_QUOTED}|{_ESCAPED_QUOTED}|{_SCHEME}[^\s'"]+)""",
    re.I | re.S,
)
# The keys of a JSON value are named freely too. vLLM's compiler has passes, which are no passwords.
_KEY_WORD = (
    r"(?:(?:passw|passc|secret|credential|pwd|api[-_]?key|token[-_]?v)[\w-]{0,40}"
    r"|(?:(?<![a-z])|(?<=[a-z])(?=(?-i:[A-Z])))(?:(?<!pre_)(?<!post_)pass|pw|auth|key|p?sk|dsn|sas|pat)[0-9]?)"
)
_SECRET_KEY = re.compile(
    rf"""({_KEY_WORD}\\{{0,8}}["']\s{{0,8}}:\s{{0,8}})({_LIST}|{_QUOTED}|{_ESCAPED_QUOTED}|\d+)""", re.I | re.S
)
# The same key as a flag: `--kv-transfer-config.extra.redis_pass`.
_DOTTED_KEY = re.compile(rf"""(-[\w-]{{1,40}}\.[\w.-]{{0,120}}?{_KEY_WORD}(?:=| +))({_QUOTED}|[^\s'"]+)""", re.I | re.S)
# A header as a pair, and a variable as Kubernetes lists it.
_SECRET_ITEM = re.compile(
    rf"""({_SECRET_WORD}["'],\s{{0,8}}(?:(?=b["'])|["']value{_ASSIGNS}))({_QUOTED})""", re.I | re.S
)
# Variables are named freely, so any word of the name counts. A small number is a setting.
_SECRET_VARIABLE = re.compile(
    r"((?<![A-Za-z0-9])(?:KEYS?|TOKENS?|SECRETS?|PASS(?:WORD)?|PWD|PAT|AUTH|HEADERS|DSN)(?:_[A-Z0-9_]{1,40})?=)"
    rf"""(?!\d{{1,6}}(?!\S))({_QUOTED}|[^\s'"]+)"""
)
_LOGIN = re.compile(
    rf"""((?:\s(?:-u|--user)\ (?!\d|\$)[\w.@-]{{1,80}}:|\blogin\ [^;&|]{{0,200}}?-p\ ))({_QUOTED}|[^\s'"]+)"""
)
_SECRET_FLAG = re.compile(rf"(?<![\w-])(--[\w-]{{0,40}}?{_SECRET_WORD}|--api[-_]ke?)(?=[\s'\",])", re.I)
_SPACED_VALUE = re.compile(rf"""(\s+(?:\\\s+)?)({_QUOTED}|(?!--|[|>&;\\]|\d>|-[a-zA-Z]{{1,3}}\s)[^\s'"]+)""", re.S)
_LISTED_VALUE = re.compile(rf"""(["']?,\s*)((?!["']--){_QUOTED})""", re.S)
# A variable, or a command that fetches the secret. Mixed case after a bare `$` is more likely a password.
_LOOKED_UP = (
    r"\$(?:[A-Z_][A-Z0-9_]*|[a-z_]*(?:key|token|secret|pass)[a-z_]*|\{\w+(?::?\?[^{}]*)?\})"
    r"|(?:\$\(|`)(?!.*(?:echo|printf|<<|=))[^()`]+[)`]"
)
_NO_SECRET = re.compile(
    rf"""(?:\\*["'])?(?:None|null|True|False|true|false|{REDACTED}|{_LOOKED_UP}|)(?:\\*["'])?[,;)}}\]]*"""
)
_KNOWN_SHAPE = re.compile(
    r"(?<![\w/-])(?:hf_[A-Za-z0-9]{16,}|(?:sk|nvapi|glpat|xox[a-z])-[\w-]{8,}|(?:gh[opsu]|github_pat)_\w{16,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]{8,})"
    r"|(?<=[Bb]earer )[\w.~+/=-]{6,}"
)
_URL_USER = re.compile(r"(?<=://)(?:[^\s/'\"]{1,2000}|[\w.-]{0,80}:(?!\d{1,5}/)[^\s'\"@]{1,200})(?=@)")
_URL_QUERY = re.compile(r"([?&](?:[\w-]{0,40}(?:signature|credential)|sig|key|auth)=)[^\s&'\"]+", re.I)

# Also as the last word of a longer name, such as `system_prompt`; but `limit_mm_per_prompt` is a setting.
_LAST_WORD = r"(?<![A-Za-z])(?<!per[-_])"
_PROMPT_TEXT = re.compile(
    rf"({_LAST_WORD}(?:prompt|text(?:_[12])?|content|input_value|query|reasoning|instructions|body|\b(?:input|output"
    rf"|arguments|suffix)){_ASSIGNS})({_QUOTED}|\\+[\"'].*)",
    re.I | re.S,
)
_PROMPT_LIST = re.compile(
    rf"({_LAST_WORD}(?:messages|prompts?|texts?|conversation|input_value|documents|\binputs?){_ASSIGNS})"
    r"[\[{(]\s*[\[{'\"\\].*",
    re.S,
)
# Without quotes, nothing shows where the text ends.
_BARE_PROMPT = re.compile(
    rf"((?<!per\ )\b(?:[Pp]rompt(?:\ text)?:\ +|input_value=))(?!{REDACTED}|None\b|b?['\"])[^\W\d].*", re.S
)
_TOKEN_IDS = re.compile(
    rf"((?:token[ _]ids|input_ids|\bprompt){_ASSIGNS}(?:array\('\w', |tensor\()?[\[(]{{1,3}})\s*\d(?:[\d,\s.]|\], ?\[)*"
)
# What is left of a request's line whose start was cut off.
_PROMPT_TAIL = re.compile(r"""['"], (?:sampling[ _])?params: ?(?:Sampling|Pooling|BeamSearch)Params""")
# Token ids that lost their name: a long run of numbers, or the end of a list that a line begins with.
_NUMBER_RUN = re.compile(r"(?<![\d.])\d{1,7}(?:,\s{1,4}\d{1,7}){11,}|\A\d[\d, ]{0,200}(?=\])")
_INLINE_DATA = re.compile(r"(?<=;base64,)[\w+/=]+")

_MEMORY_VARIABLE = re.compile(
    r"(?:CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
    r"|PYTORCH_(?:CUDA_|HIP_)?ALLOC_CONF|PYTORCH_NO_CUDA_MEMORY_CACHING|NCCL_(?:SHM_DISABLE|CUMEM_\w+|BUFFSIZE)"
    r"|LWS_(?:LEADER_ADDRESS|WORKER_INDEX|GROUP_SIZE)"
    r"|RAY_memory_\w+|MAX_JOBS|LMCACHE_MAX_LOCAL_CPU_SIZE"
    r"|VLLM_(?:USE_V1|USE_V2_MODEL_RUNNER|ATTENTION_BACKEND|PP_LAYER_PARTITION|TARGET_DEVICE"
    r"|CPU_KVCACHE_SPACE|MEMORY_\w+|ALLOW_LONG_MAX_MODEL_LEN|KEEP_ALIVE_ON_ENGINE_DEATH|PROCESS_NAME_PREFIX"
    r"|USE_SIMPLE_KV_OFFLOAD|FUSED_MOE_CHUNK_SIZE|MM_INPUT_CACHE_GIB|\w*WORKSPACE\w*)"
)


def redact(text: str) -> str:
    """Safe to apply twice. Quotes and brackets stay balanced, so a redacted command can still be split."""
    tail = _PROMPT_TAIL.search(text)
    if tail and not _PROMPT_TEXT.search(text, 0, tail.end()):
        text = REDACTED + text[tail.start() :]
    text = _PROMPT_LIST.sub(rf"\1{REDACTED}", text)
    text = _PROMPT_TEXT.sub(lambda match: match[1] + _blank(match[2]), text)
    text = _BARE_PROMPT.sub(rf"\1{REDACTED}", text)
    text = _TOKEN_IDS.sub(rf"\1{REDACTED}", text)
    text = _NUMBER_RUN.sub(REDACTED, text)
    return redact_secrets(_INLINE_DATA.sub(REDACTED, text))


def redact_secrets(text: str) -> str:
    """Return a setting without its secrets. It holds no client's text, so lists of numbers and templates stay."""
    text = _URL_USER.sub(REDACTED, text)
    text = _URL_QUERY.sub(rf"\1{REDACTED}", text)
    for named in (_SECRET_PAIR, _SECRET_KEY, _DOTTED_KEY, _SECRET_ITEM, _SECRET_VARIABLE, _LOGIN):
        text = named.sub(lambda match: match[1] + _blank(match[2]), text)
    return _KNOWN_SHAPE.sub(REDACTED, _redact_flag_values(text))


@functools.lru_cache(maxsize=256)
def safe_id(request_id: str) -> str:
    """Return a request's id as it is kept: short, and without secrets. The probe sends the same ones many times."""
    return redact_secrets(request_id[: 2 * LONGEST_ID])[:LONGEST_ID]


def redact_argv(argv: list[str]) -> list[str]:
    words: list[str] = []
    flag = None
    for word in argv:
        name, equals, value = word.partition("=")
        if flag and not (word.startswith("--") or re.fullmatch(r"-[a-zA-Z]{1,3}", word)):
            words.append(word if _NO_SECRET.fullmatch(word) else REDACTED)
            flag = flag if _takes_several(flag) else None
        elif (
            equals
            and " " not in name
            and (is_secret_name(name) or _SECRET_VARIABLE.search(f"{name}={value[:8]}".replace(" ", "_")))
        ):
            words.append(word if _NO_SECRET.fullmatch(value) else f"{name}={REDACTED}")
            flag = None
        else:
            words.append(redact_secrets(word))
            flag = word if _SECRET_FLAG.match(f"{word} ") or (word.startswith("--") and is_secret_name(word)) else None
    return words


def is_secret_name(name: str) -> bool:
    """Whether a flag, argument or variable of this name holds a secret."""
    return _SECRET_NAME.search(name[-80:]) is not None or _DOTTED_KEY.fullmatch(f"{name}=x") is not None


def memory_env(env: Mapping[str, str]) -> dict[str, str]:
    """Only the variables that bear on memory, devices or the place in a replica."""
    return {
        name: redact_secrets(value)
        for name, value in env.items()
        if _MEMORY_VARIABLE.fullmatch(name) and not is_secret_name(name)
    }


def _takes_several(flag: str) -> bool:
    return flag.replace("_", "-") == "--api-key"


def _blank(value: str) -> str:
    if _NO_SECRET.fullmatch(value):
        return value
    if re.match(_LIST, value):
        mark = re.search(r"""\\*["']""", value)
        return "[{0}{1}{0}]".format(mark[0] if mark else "'", REDACTED)
    if value[:2] in ("b'", 'b"'):
        return "b" + _blank(value[1:])
    quote = value[: len(value) - len(value.lstrip("\\")) + 1]
    if quote[-1] in "'\"":
        return f"{quote}{REDACTED}{quote}"
    return REDACTED + value[len(value.rstrip(",;)}]")) :]


def _redact_flag_values(text: str) -> str:
    """`--api-key one two`, and the same as items of a list."""
    parts, position = [], 0
    while flag := _SECRET_FLAG.search(text, position):
        parts.append(text[position : flag.end()])
        position = flag.end()
        while value := _LISTED_VALUE.match(text, position) or _SPACED_VALUE.match(text, position):
            parts.append(value[1] + _blank(value[2]))
            position = value.end()
            if not _takes_several(flag[1]):
                break
    return "".join(parts) + text[position:]
