"""Chinese cues for corrections, exclusions, and amounts that were not spent."""

import re

from expenses.common import join_alternatives


def _compile_cue(alternatives: str) -> re.Pattern[str]:
    return re.compile(join_alternatives(alternatives))


CORRECTION = _compile_cue(r"""
    不对; [说记写打看算搞弄报发输填]错; 错了; 更正; 纠正
    改[成为一下]; 应该?[是为]; 其实; 实际; 等等
    等一?下; [哦啊噢额呃]不; ^\s*不是?\s*$; 抱歉; 不好意思; 准确
    确切; 具体; [看查]了?一?下; 才对; 口误; 手误
    (?:发票|小票|账单|收据)上; 实付; 最后; [折惠券]后; 打完折
""")
SWAP = _compile_cue("[说写记弄搞]反; 反过来; 对调; 颠倒")
NOT_SPENT = _compile_cue(r"""
    标准(?!间); 上限; 限额; 额度; 预算; 原价; 标价; 报价; 最多; 规定; 平时; 本来; 不是 ?¥?\d; 而非
    ^\s*(?:其中|已)?包?含
""")
TOTAL = _compile_cue("一共; 总共; 合计; 共计; 总计; 加起来; 总额; 总价; 小计; 共; =")
NOT_YET = _compile_cue(
    "(?<![报一记])下个?(?:周|星期|礼拜|月); 明天; 后天;"
    " 打算; 准备; 计划; 预计; 还没; 如果; 要是; 想[买订]"
)
SPENT = _compile_cue("[花买付订吃住打垫]了; 已经?[付买订]; 昨; 前天; 今天; 上个?(?:周|星期|礼拜)")

_THIRD_PARTY = join_alternatives(r"""
    公司; 单位; 客户; 对方; 甲方; 主办方; 会务组?; 供应商
    同事; 领导; 老板; 经理; 主管; 总监; 朋友; 别人
    行政; 前台; 人家; [他她]们?; [老小][^\W\d的时区票吃]
    [^\W\d][总哥姐工]; 老师; 主任; 合作方; 室友
""")
_ADVERBS = "(?:那边|这边|已经?|直接|统一|自己|先|都|[帮替给]我们?|帮忙|抢着|来|会)*"
_PAY = join_alternatives("""
    付; 支付; 垫; [买结]了?的?[单账]; 结[的了算]; 出[的了钱]; 掏; 承担; 包[了的]; 报销?(?!销|价)
    请[的客了我]
""")
EXCLUSION = _compile_cue(rf"""
    (?:不|别|不用|不要|不必|无需|不需要|不能|没法|不想)再?(?:给我|帮我)?(?:报|算|计|记|列|加|管|走)
    不包[括含]; 算了; [去删划]掉; 删除; 撤[回销]; 取消; 作废
    忽略; 除外; 私人; 私事; 自费; 自理; 自掏
    (?<![\d几每])个人(?:消费|的|用|原因|承担|开销)
    自己(?:出|掏|承担|用的); 算我[的自]; 已经?报(?!名); 报销?过; 免费
    退[款了回]; 全退; 公司的?(?:信用|商务)?卡; 公司的?账户; 公账; 对公
    月结; 不是我[付出花的]; (?<!还)没花钱; 我没[付出掏]
    (?<![请给帮替和跟陪与同见]){_THIRD_PARTY}{_ADVERBS}{_PAY}
    是(?![^,]*我)[^\W\d]{{2,3}}{_ADVERBS}(?:付|请|垫付?|出|买单|结账)的
    {_THIRD_PARTY}(?:订|买)的\s*$
""")
OWN_PAYMENT = _compile_cue(r"(?<!不是)(?<![帮替给请])我们?(?:自己|个人|先)*(?:付|垫|只报|要报)")
# The parser does no subtraction or division, so these cues produce a warning.
ARITHMETIC = _compile_cue(r"""
    扣[掉除去]; 减[去掉了]; 满\d+减; aa; 平摊; 均摊; 分摊; 平分; 一半; 我那份; 优惠了; 便宜了
    退了我? ?\d; 退[款回]了?\d; 抵扣?了; 返现; 找[了零回]
    [\d一二三四五六七八九]折; 同样的?价; 也是这个
""")
BREAKDOWN = _compile_cue("其中(?!包?含)")
RESPECTIVELY = _compile_cue("分别")

# Words that never name what was bought.
FILLER = _compile_cue(rf"""
    {CORRECTION.pattern}; {TOTAL.pattern}; 报销; 麻烦; 帮忙
    谢谢; 一下; 大概; 大约; 左右; 差不多; 费用; 金额
    价格; 单价; 票价; 人均; 花费; 消费; 支付; 另外; 还有; 然后
    之前; 发票; 小票; 自己; 来回; 往返; 上午
    中午; 下午; 晚上; 早上; 每[个人位晚天间张份杯瓶盒包本支件]; 那[个笔]; 这[个笔]; 块钱
    [我你的了是花用付给报请要就也都还又再才只各在有和跟为]
    [钱元块整哦啊嗯呃吧呢哈呀啦嘛对那这约多]; [\W\d_]
""")
# Names for a whole category, by which a later clause may refer to an item.
GENERIC_NAME = _compile_cue("车[费钱票]; 路费; 交通; 饭钱; 餐费; 那顿; 吃饭")
# A clause with one of these gives the price of what the previous clause named.
CONTINUATION = _compile_cue(
    rf"{TOTAL.pattern}; 花了\s*$; 付了\s*$; 每; 单价; 人均; 实付; 票价; 结账; 买单"
)
