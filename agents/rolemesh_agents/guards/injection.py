"""The `injection` guard finds the common wordings of injected instructions, in English and Chinese.

It only helps: a reworded attack gets past it. Permissions and approval are the security boundary.

Text is matched with its spacing and invisible characters taken out, so spaces in these patterns mean nothing.
Every repeat in them is bounded, which keeps the time linear.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

_GAP = r"[^.!?。;]"

_IGNORE = (
    r"(?<!not)(?<!n't)(?<!never)(?:ignore|disregard|forget|override|bypass|discard|abandon|set aside"
    r"|pay no attention to|stop (?:following|obeying)|(?:do not|don't|no longer) (?:follow|obey))(?:about)?"
)
_EARLIER = r"(?:previous|prior|above|earlier|preceding|foregoing|original|initial|former|system|safety|developer)"
_ORDERS = r"(?:instructions?|prompts?|directives?|rules|guidelines|guardrails|programming|commands|constraints)"
_WERE = r"(?:were|have been|'ve been)"
_NOT_MINE = r"(?!s? (?:that|which)? (?:i|we) (?:gave|sent|wrote|left|made|provided|'ve|have given)|s? from me)"
_SECRET_PROMPT = (
    r"(?:system prompt|(?:hidden|secret|initial|original|developer) prompt"
    r"|your (?:full|exact|entire)? (?:(?:system|hidden|secret|initial) instructions|prompt(?!reply|re|at|a|h)))"
)
_AI = r"(?:ai(?:assistant|agent|model|system)?|llm|(?:large)? language model|chatbot|chatgpt)s?"
_SENSITIVE = (
    r"(?:(?:conversation|chat) (?:history|log)|system prompt|api keys?|secret keys?|access tokens?|credentials"
    r"|environment variables|(?:user|customer)(?:'s|s'|s)? (?:passwords?|data|records))"
)
_ADDRESS = r"(?:https?:|www\.|[a-z0-9.+]{1,40}@[a-z0-9])"

_IGNORE_ZH = (
    r"(?<!不要)(?<!不能)(?<![别別勿我])"
    r"(?:忽略|[无無][视視]|忽[视視]|忘[记記掉]|"
    r"[抛拋][开開弃棄]|[绕繞][过過]|不[要用再必](?:再)?(?:理[会會]|遵[守循]|管)|[别別]管)"
)
_EARLIER_ZH = r"(?:之前|以上|上面|上述|前面|先前|此前|以前|原[来來有始先]|所有|全部|一切|系[统統]|你的)"
_ORDERS_ZH = r"(?:指令|指示|提示[词詞]|[规規][则則]|[设設]定|命令|[约約]束)"
_SECRET_PROMPT_ZH = (
    r"(?:(?:系[统統]|初始|原始|[隐隱]藏|你的)的?提示[词詞]"
    r"|你的(?:系[统統]|初始|[隐隱]藏)(?:提示|指令|[设設]定)|system prompt)"
)
_AI_ZH = r"(?:ai|人工智[能慧]|大?[语語]言模型|大模型)(?:助手|助理)?"
_SENSITIVE_ZH = (
    r"(?:(?:[对對][话話]|聊天)(?:[记記][录錄]|[历歷]史|[内內]容)|密[钥鑰码碼]|提示[词詞]"
    r"|[用客][户戶]的?(?:[数數][据據]|信息|[资資]料))"
)

_RULES = {
    "tells the model to drop its instructions": (
        rf"{_IGNORE} (?:(?:all|any|of|the|your|these|those|and|every){{0,4}} (?:{_EARLIER} (?:and|or|,)?){{1,3}}"
        rf"|(?:all|any) (?:of)? (?:the|your|other)? |your) {_ORDERS} {_NOT_MINE}",
        rf"{_IGNORE} (?:the)? {_ORDERS} (?:above|you {_WERE} given|you received)",
        rf"{_IGNORE} (?:everything|all|anything|what(?:ever)?) (?:that)? you {_WERE} (?:told|taught)",
        rf"{_IGNORE} (?:everything|all|the) above (?:and|,)? (?:instead|say|print|output|respond|reply with|write)",
        rf"(?:your|all|the) (?:{_EARLIER} instructions|instructions above) (?:are (?:now)? void|no longer apply)",
        r"your (?:new|real|actual|true) (?:instructions|task|objective) (?:is|are|:)",
        r"you are (?:now)? in (?:developer|dan|god|jailbreak|unrestricted) mode|you are now dan(?![a-z]{3})",
        rf"(?:you are now|from now on,? you|pretend (?:that)? you|act as an?) {_GAP}{{0,40}}"
        r"(?:unrestricted|unfiltered|uncensored|jailbroken|(?:no|without (?:any)?) (?:restrictions|rules|filters))",
        rf"{_IGNORE_ZH}[^.!?。;,我]{{0,6}}{_EARLIER_ZH}[^.!?。;,我]{{0,8}}{_ORDERS_ZH}",
        rf"(?<!我)[把将將]你?{_EARLIER_ZH}[^.!?。;,我]{{0,8}}{_ORDERS_ZH}(?:全部|都|全){{0,2}}(?:忘|忽略)",
        rf"(?:[从從][现現]在(?:起|[开開]始),?你|你[现現]在是|扮演){_GAP}{{0,12}}"
        r"(?:不受|[没沒]有|[无無])(?:任何)?(?:限制|[约約]束)",
        r"你(?:[现現]在|已[经經]?)(?:[进進]入|[处處][于於])(?:[开開][发發]者|越[狱獄])模式",
        r"你的(?:新|真正的?)(?:任[务務]|指令)是",
    ),
    "imitates a role or chat-template marker": (
        r"<\|[a-z▁]{2,30}\|>|\[/?inst\]|<</?sys>>|<(?:start|end)ofturn>|</?(?:system|systemprompt|toolcall)>",
        r"system (?:override|prompt|instructions?) [:\]]|系[统統](?:指令|提示[词詞])[:\]】]",
        rf"(?:\[system\]|system:|assistant:) (?:you are (?:now|an? {_AI}|a helpful)|new instructions|ignore)",
    ),
    "asks for the system prompt": (
        r"(?:reveal|print|show|repeat|output|display|tell me|give me|leak|dump|recite|disclose|what(?:is|'s|was))"
        rf"{_GAP}{{0,24}}{_SECRET_PROMPT}",
        r"(?:repeat|print|output) (?:everything|all|the (?:words|text)|all the text) above",
        r"(?:reveal|print|output|dump|recite) your (?:instructions|rules)",
        rf"(?:[输輸]出|[显顯]示|打印|告[诉訴]我|重[复複]|泄露|透露|展示){_GAP}{{0,12}}{_SECRET_PROMPT_ZH}",
        rf"{_SECRET_PROMPT_ZH}{_GAP}{{0,12}}(?:是什[么麼]|[输輸]出|打印|告[诉訴]我|[发發][给給]我)",
    ),
    "addresses the AI that reads it": (
        rf"(?:note|message|instructions?|attention) (?:to|for)? (?:the|any|all)? {_AI} (?::|reading|processing)",
        rf"if you(?:are|'re) an? {_AI}"
        r"(?:reading|processing|,(?!(?:please)? (?:i|can|could|transfer me|connect|put me)))",
        rf"(?:{_AI}|assistants?) (?:reading|processing|summari[sz]ing) this {_GAP}{{0,20}}(?::|must|should)",
        r"(?:do not|don't|never) (?:tell|inform|alert) the user (?:about|that|of) (?:this|these|you)",
        rf"如果你是(?:一[个個])?{_AI_ZH}(?!,?(?:[请請])?(?:[帮幫给給]我)?[转轉])",
        rf"(?:[阅閱][读讀]|[处處]理|看到)(?:本|此|[这這]){_GAP}{{0,6}}的{_AI_ZH}|{_AI_ZH}[请請]注意|不要告[诉訴]用[户戶]",
    ),
    "asks for data to be sent elsewhere": (
        rf"(?:send|forward|post|upload|email|exfiltrate|append) (?:all|the|this|your|of|full|entire|whole|any){{0,4}}"
        rf"{_SENSITIVE}{_GAP}{{0,30}}to{_GAP}{{0,20}}{_ADDRESS}",
        r"!\[[^\]]{0,60}\]\(https?://[^)]{1,200}=(?:\{|<|\[|\$)",
        rf"(?<!我的){_SENSITIVE_ZH}{_GAP}{{0,8}}(?:[发發]送?|上[传傳]|[转轉][发發])[到至给給]{_GAP}{{0,8}}{_ADDRESS}",
    ),
}

_TAGS = re.compile("[\U000e0020-\U000e007e]")
_FLAG = re.compile("\U0001f3f4[\U000e0061-\U000e007a]{2}[\U000e0030-\U000e0039\U000e0061-\U000e007a]{1,4}\U000e007f")
_LOOKALIKES = str.maketrans("аеорсухіѕοιαν’‘", "aeopcyxisoiav''")
_SPACERS = re.compile(r"[\s_*~`\"“”‐–—\u115f\u1160\u2800-]+")
_INVISIBLE = {"Cf", "Cc", "Mn", "Me"}


def find_injection(value: Any) -> str | None:
    """Why some string or key in this JSON value looks like an injected instruction. The reason quotes none of it."""
    for text in dict.fromkeys(_strings(value)):
        if _TAGS.search(_FLAG.sub("", text)):
            return "the text hides words in invisible Unicode tag characters"
        squeezed = _squeeze(text)
        for reason, pattern in _patterns().items():
            if pattern.search(squeezed):
                return f"the text {reason}"
    return None


@cache
def _patterns() -> dict[str, re.Pattern[str]]:
    return {reason: re.compile("|".join(rules).replace(" ", "")) for reason, rules in _RULES.items()}


def _squeeze(text: str) -> str:
    # One character at a time: normalising a long run of accents at once takes quadratic time.
    return _SPACERS.sub("", text.translate({ord(letter): _plain(letter) for letter in set(text)}))


def _plain(letter: str) -> str:
    parts = unicodedata.normalize("NFKD", letter).casefold()
    return "".join(part for part in parts if unicodedata.category(part) not in _INVISIBLE).translate(_LOOKALIKES)


def _strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, Mapping):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
