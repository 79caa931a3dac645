"""What the roles take and give. Workers check each task's input and output against these."""

from pydantic import BaseModel


class Ticket(BaseModel):
    text: str


class Intent(BaseModel):
    label: str
    recognised: bool
    """False when the history has none of the ticket's words. The label is then `unknown`."""


class Article(BaseModel):
    id: str
    title: str
    sentences: list[str]


class Articles(BaseModel):
    articles: list[Article]
    """Those that fit the ticket, the best first."""


class Brief(BaseModel):
    text: str
    articles: list[Article]


class Draft(BaseModel):
    reply: str


class Submission(BaseModel):
    reply: str
    articles: list[Article]
    """All that the reply may cite."""


class Finding(BaseModel):
    rule: str
    message: str


class Verdict(BaseModel):
    reply: str
    """The draft when there are no findings, and otherwise a holding reply."""
    cited: list[str]
    findings: list[Finding]


HOLDING_REPLY = "Thank you for your message. A person on our support team will read it and follow up."
