"""The words that fields are commonly named with. Where no schema says what is a field, a shape names only these."""

FIELD_WORDS = frozenset(
    """
    a account action active add address after agent all amount annotations answer api app arg args argument arguments
    array asset assignee assistant at attachment attachments attributes author authorization base before block blocks
    body branch by cache call calls capabilities case category channel children choice choices city class client code
    column columns command comment comments commit completion config content contents context cost count country created
    currency current cursor customer customers data database dataset date day days default definition definitions delete
    delta depth description destination detail details diff directory doc document documents domain draft dry duration
    edit edits element email enabled encoding end entities entity entries entry error errors event events exclude
    expression field fields file filename files filter filters finish first folder force format from full function group
    has hash head header headers height hint history host id ids image images in include index info input inputs
    instructions internal invoice is issue item items json jsonrpc key keys keyword keywords kind kwargs label labels
    language last lat latitude length level library limit line lines link list locale location lon longitude max message
    messages meta metadata method mime min mode model month more name names namespace new next node nodes note notes num
    number object of offset old on only op operation option options order orders org out output outputs owner page pages
    parameters params parent part parts password path paths pattern payload per phone plan port position price priority
    product progress project prompt properties property protocol provider pull quantity query question range reason
    reasoning record records recursive ref refusal region repo repository request required resource resources response
    result results role root row rows run schema scope score search selector server session since size skip sort source
    space sql start state status step steps stop stream string structured subject success summary system table tables
    tag tags target task team temperature template text thought thread ticket time timeout timestamp timezone title to
    token tokens tool tools top topic total traceparent tracestate type unit units until update updated uri url urls
    usage use user username users value values version width with year zone
    """.split()  # noqa: SIM905
)
