"""Chinese words with an unambiguous category. The list is model-written and incomplete."""

import re

from expenses.english import lexicon as english_lexicon

WORDS = {
    "transport": """
        交通 打车 打的 打了车 打个车 打了个车 叫车 出租 的士
        计程车 网约车 专车 快车 顺风车 拼车 包车
        滴滴 高德 曹操 摩的 车费 车钱 车票 路费 高铁 动车 火车 城际 卧铺 硬卧 软卧 硬座 等座 商务座
        地铁 捷运 轻轨 快轨 磁悬浮 公交 公车 巴士 大巴 班车
        客车 汽车 客运 机场快线 飞机 机票 航班 航空
        经济舱 国航 东航 南航 海航 机建 改签 退票 托运 行李费 轮渡 渡轮 船 加油 油费 油钱 汽油 柴油
        燃油 箱油 的油 号油 充电费 充电桩 车充电 过路 过桥 通行费 高速 停车 泊车 租车 租了车 代驾
        单车 骑行 去程 回程 返程 单程 接机 送机 坐车 乘车 车
    """,
    "meals": """
        餐 饭 吃 喝 伙食 食堂 早点 早茶 夜宵 宵夜 外卖 便当 请客 宴请 招待 下午茶 茶歇 点心 零食
        小吃 咖啡 拿铁 美式 奶茶 茶 饮料 饮品 果汁 可乐 矿泉水 瓶水 箱水 桶水 啤酒 红酒 白酒 酒水
        牛奶 豆浆 水果 面包 蛋糕 三明治 汉堡 披萨 沙拉 寿司 日料 火锅 烧烤 烤鸭 烤肉 烤鱼 撸串
        麻辣烫 黄焖鸡 炸鸡 牛排 海鲜 包子 小笼包 饺 馄饨 煎饼 油条 粥 米线 米粉 螺蛳粉 肠粉 面条
        拉面 泡面
        肉面 碗面 拌面 炒面 麵 菜 肉夹馍 星巴克 瑞幸 喜茶 肯德基 麦当劳 必胜客 海底捞 沙县 饿了么
    """,
    "lodging": """
        住宿 酒店 宾馆 旅馆 旅店 旅舍 客栈 民宿 招待所 青旅
        公寓 房费 房钱 房间 订房 标间 单间 大床房
        双床房 间房 住了 住店 入住 续住 住的 住一 如家 汉庭 全季 亚朵 锦江之星 维也纳 桔子 格林豪泰
        希尔顿 万豪 喜来登 香格里拉 凯悦 洲际 宜必思 住
    """,
    "other": """
        办公 文具 耗材 打印 复印 印刷 装订 名片 海报 传单 易拉宝 横幅 展架 物料 资料 快递 邮寄 邮费
        邮票 寄 顺丰 闪送 运费 物流 纸 笔 本子 文件夹 文件袋 信封 胶带 胶水 订书机 墨盒 硒鼓 白板
        电脑 鼠标 键盘 显示器 耳机 u盘 硬盘 数据线 网线 充电器 充电线 充电宝 转接 插座 插排 电池
        话费 流量 电话 手机 宽带 网费 软件 会员 订阅 域名 服务器 注册费 报名费 会务费 会议费 会议室
        场地 培训 课程 考试 教材 书 签证 护照 保险 礼品 礼物 礼盒 鲜花 束花 花篮 洗衣 干洗 雨伞 维修
        门票 公证 刻章 口罩 药 餐巾纸
    """,
}
CATEGORY_BY_WORD = {word: category for category, words in WORDS.items() for word in words.split()}
LEXICON_WORD = re.compile("|".join(sorted(CATEGORY_BY_WORD, key=len, reverse=True)))
# In 从酒店打车到火车站 and 在高铁上, the lexicon words are locations or times, not the purchase.
_PLACE = "(?:酒店|宾馆|民宿|餐厅|饭店|食堂|咖啡[馆厅店]|会议室|房间)"
LOCATION = re.compile(
    rf"(?:[从去到回往至]|(?<!住)在)了?{_PLACE}|{_PLACE}(?:附近|楼下|旁边|门口|对面|[到去至])"
    r"|(?:高铁|火车|地铁|汽车|公交|客运|车)站|(?:高铁|火车|动车|飞机|车|船)上|飞机场|办公室|等车"
    r"|(?:吃完饭|饭后|下了?(?:飞机|高铁|火车))"
)


def find_words(phrase: str) -> list[str]:
    """Return the lexicon words in `phrase` that name a purchase."""
    return LEXICON_WORD.findall(LOCATION.sub(" ", phrase))


def find_category(phrase: str, guess: bool = False) -> str | None:
    """Return the category of what `phrase` names. With `guess`, a location word also counts."""
    words = find_words(phrase)
    if not words and guess:
        words = LEXICON_WORD.findall(phrase)
    if not words:
        return english_lexicon.find_category(re.sub("[^a-z]+", " ", phrase).strip())
    # A Chinese noun phrase ends with its head, so 酒店停车费 is parking. A one-character word
    # is weaker evidence, except that 酒店吃饭 and 酒店早餐 are meals.
    specific_words = [word for word in words if len(word) > 1 or word in "餐饭吃喝"]
    return CATEGORY_BY_WORD[(specific_words or words)[-1]]
